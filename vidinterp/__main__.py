from vidinterp.apps.cli.main import main

main()
