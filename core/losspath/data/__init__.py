"""Tokenization of texts, chats and collated rows, and conversion of tokens to a Batch."""
