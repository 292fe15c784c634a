"""The `csv` task: from a spreadsheet as people save it to tensors that every site encodes alike.

A file becomes a `sheet` of text, whose `cells` are read as numbers, dates or categories. A `summary` of each site's
columns is all that `draft` needs for a schema, under which `encoding` makes the tensors.
"""
