entry: zoo.main
steps: 5
