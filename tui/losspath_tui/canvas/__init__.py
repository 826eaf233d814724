"""Model-independent rendering: styled text lines, charts, tables and the canvas widget."""
