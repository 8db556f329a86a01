from vaeclip.cli import main

main()
