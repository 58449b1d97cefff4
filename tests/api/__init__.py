"""The package as a whole: arguments, arrays, processes and the manual."""
