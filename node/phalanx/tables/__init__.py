"""The `csv` task: from a spreadsheet as people save it to tensors that every site encodes alike."""
