"""Front ends, which cut a program into regions."""
