"""Extracts a record from text, as JSON that fits a schema: python extract_json.py BUNDLE"""

import json
import sys

import foretree

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "city": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
    },
    "required": ["name", "city", "age"],
    "additionalProperties": False,
}
TEXT = "Marta, who is 34, has run a bicycle shop in Porto for nine years."

with foretree.load(sys.argv[1]) as model:
    messages = [{"role": "user", "content": f"Give the name, city and age as JSON.\n\n{TEXT}"}]
    print(json.loads(model.generate(messages, json_schema=SCHEMA).text))
