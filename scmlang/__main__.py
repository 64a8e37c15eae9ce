from scmlang.cli import main

main()
