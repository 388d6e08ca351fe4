"""Tables as people keep them: CSV, TSV, Parquet, JSON Lines, xlsx or a DataFrame."""

from foretrain.io.tables.formats import column_key
from foretrain.io.tables.table import DATAFRAME, Table, TableLike, read_table, write_csv

__all__ = ["DATAFRAME", "Table", "TableLike", "column_key", "read_table", "write_csv"]
