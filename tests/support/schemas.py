"""Generates JSON Schemas."""

_NAMES = ("name", "total", "a/b", "m~n", "größe", "名称", 'say "hi"', "x y", "type", "$ref", "0")
_FORMATS = ("date", "time", "date-time", "uuid", "ipv4")
_PATTERNS = (r"^[A-Z]{2}-\d{3}$", r"^(yes|no)!?$", r"^[äöü中]{1,3}$", r'^["\\/]{2}$', r"^\d+\.\d\d$")
_CONSTANTS = (None, True, 0, -7, 2.5, "", "café", "line\nbreak", "<|im_end|>", [1, "a"], {"k": {}})


def random_schema(chance):
    definitions = {}
    schema = _schema(chance, 3, definitions)
    return schema | ({"$defs": definitions} if definitions else {})


def _schema(chance, depth, definitions):
    def inner():
        return _schema(chance, depth - 1, definitions)

    low = chance.randint(-50, 50)
    high, few = low + chance.randint(6, 999), chance.randint(0, 2)
    scalars = [
        {"type": "string"},
        {"type": "string", "minLength": few, "maxLength": few + chance.randint(0, 6)},
        {"type": "string", "pattern": chance.choice(_PATTERNS)},
        {"type": "string", "format": chance.choice(_FORMATS)},
        {"type": "integer", "minimum": low, "maximum": high},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": chance.randint(2, 5)},
        {"type": "number", "exclusiveMinimum": low, "maximum": high + 0.5},
        {"type": chance.sample(["boolean", "null", "integer"], 2)},
        {"enum": chance.sample(_CONSTANTS, 3)},
        {"const": chance.choice(_CONSTANTS)},
    ]
    kind = chance.choice(["scalar", "object", "object", "array", "tuple", "map", "anyOf", "oneOf", "allOf", "$ref"])
    if not depth or kind == "scalar" or (depth < 3 and chance.random() < 0.6):
        return chance.choice(scalars)
    if kind == "object":
        names = chance.sample(_NAMES, chance.randint(1, 3))
        more = chance.choice([{}, {"additionalProperties": False}])
        return {"type": kind, "properties": {name: inner() for name in names}, "required": names[few:]} | more
    if kind == "array":
        return {"type": kind, "items": inner(), "minItems": few, "maxItems": few + 1}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [inner(), inner()], "items": False, "minItems": 2}
    if kind == "map":
        return {"type": "object", "additionalProperties": inner(), "minProperties": 1, "maxProperties": 2}
    if kind == "anyOf":
        return {kind: [inner(), inner()]}
    if kind == "oneOf":
        return {kind: [{"type": "array", "items": inner(), "maxItems": 1}, {"type": "boolean"}]}
    if kind == "allOf":
        return {kind: [{"type": "object", "properties": {key: inner()}, "required": [key]} for key in "ab"]}
    definitions[name := f"node{len(definitions)}"] = node = {"type": "object", "required": ["value"]}
    node["properties"] = {"value": inner(), "next": {"$ref": f"#/$defs/{name}"}}
    return {"$ref": f"#/$defs/{name}"}
