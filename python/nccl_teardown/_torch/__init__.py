"""Every private torch name that the package uses. It is the program that imports torch."""
