from epd_cli.main import main

main()
