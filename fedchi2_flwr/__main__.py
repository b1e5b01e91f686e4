from fedchi2_flwr.cli.main import main

if __name__ == "__main__":
    main()
