"""The one table reader: CSV, TSV, JSON lines and Parquet, as people save them."""
