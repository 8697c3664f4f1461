"""What the parts of a manifest are made of."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Size = Annotated[int, Field(gt=0, le=1 << 48)]


class Record(BaseModel):
    """An alias is the key in the file, which every release must keep."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, populate_by_name=True)
