from npucc.cli.main import main

main()
