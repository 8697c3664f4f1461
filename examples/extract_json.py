"""Extracts a record from text, as an instance of a class: python extract_json.py BUNDLE"""

import sys

import pydantic

import foretree

TEXT = "Marta, who is 34, has run a bicycle shop in Porto for nine years."


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=40)
    city: str = pydantic.Field(max_length=40)
    age: int = pydantic.Field(ge=0, le=130)


with foretree.load(sys.argv[1]) as model:
    messages = [{"role": "user", "content": f"Give the name, city and age as JSON.\n\n{TEXT}"}]
    print(repr(model.generate(messages, json_schema=Person).parsed))
