"""From files to files, without making a table: the commands of the same names."""
