"""Data sets and scans, from the files on disk to the arrays that a network sees."""
