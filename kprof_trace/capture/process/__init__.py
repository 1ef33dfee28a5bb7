"""What a recording needs of the process that it is in: signals, imports, patches and its rank."""
