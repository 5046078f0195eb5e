from bucketred._cli.command import main

main()
