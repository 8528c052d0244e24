from sim2real_lib.cli import main

if __name__ == "__main__":
    main()
