"""Files to keys.

Every format is a `Source` (source.py) of text cells: delimited.py, parquet.py and sparse.py. One
`Encoder` turns cells into keys, by the roles that columns.py gives the columns. log.py joins them.
"""
