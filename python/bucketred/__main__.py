from bucketred._launch.command import main

main()
