from losspath_tui.cli import main

main()
