from moot_cli.main import main

main()
