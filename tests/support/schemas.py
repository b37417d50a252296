"""Random JSON Schemas, whose values are short enough for a toy model to finish."""

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": 10, "maximum": 999},
    {"type": "integer", "minimum": -20, "maximum": 20, "multipleOf": 5},
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
    {"type": "string", "pattern": "7", "maxLength": 3},
    {"type": "string", "format": "date"},
    {"enum": ["red", "12", 'a "b"', " é\n", ""]},
    {"enum": [1, "2", None, [3]]},
    {"const": "true"},
    {"type": ["string", "integer"], "maxLength": 2, "minimum": 100, "maximum": 200},
    {"type": ["string", "null"], "enum": ["a", None]},
    {"$ref": "#/$defs/size"},
    {"$ref": "#/$defs/point", "description": "Where"},
]
DEFINITIONS = {
    "size": {"type": "string", "enum": ["S", "L"]},
    "point": {
        "type": "object",
        "properties": {"size": {"$ref": "#/$defs/size"}},
        "required": ["size"],
        "additionalProperties": False,
    },
}


def random_schema(random):
    """Of an object."""
    return _object(random, 2) | {"$defs": DEFINITIONS}


def _object(random, depth):
    names = random.sample(["a", "b", "sum", "the key", "é"], random.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: _value(random, depth - 1) for name in names},
        "required": [name for name in names if random.random() < 0.7],
        "additionalProperties": False,
    }


def _value(random, depth):
    match random.randrange(6) if depth else None:
        case 0:
            return _object(random, depth)
        case 1:
            return {"type": "array", "items": _value(random, depth - 1), "minItems": random.randrange(2), "maxItems": 2}
        case 2:
            return {"anyOf": [_value(random, depth - 1) for _ in range(2)]}
    return random.choice(LEAVES)
