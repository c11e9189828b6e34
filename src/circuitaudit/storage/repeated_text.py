"""Columns in which a long text stands on many rows, as a prompt does on each of its tokens.

With a copy for each row, memory would grow with the square of a prompt's length. To pandas these
are ordinary `str` columns, and in a file ordinary strings.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

# Unlike the default, which is backed by Arrow, its rows can refer to one string.
REPEATED_TEXT = pd.StringDtype("python", na_value=np.nan)


def repeated_columns(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name, dtype in frame.dtypes.items() if dtype == REPEATED_TEXT]


def encoded(column: pd.Series) -> pa.DictionaryArray:
    codes, texts = pd.factorize(column)
    indices = pa.array(codes, pa.int32(), mask=codes < 0)
    return pa.DictionaryArray.from_arrays(indices, pa.array(list(texts), pa.string()))


def decoded(column: pa.ChunkedArray) -> pd.Series:
    return column.to_pandas().astype(object).astype(REPEATED_TEXT)
