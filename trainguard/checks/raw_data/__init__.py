"""Raw data: files, columns and cells that a trainer cannot read, or that are not what their author meant."""
