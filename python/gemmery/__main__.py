from gemmery.cli import main

main()
