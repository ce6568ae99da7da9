from llama_bisect.cli.main import main

main()
