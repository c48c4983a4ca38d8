- {id: a, async: true, run: make}
- {id: b, async: true, run: make, output_schema: {type: object, properties: {n: {type: string}}}}
- {id: c, async: true, for_each: [1], run: make, output_schema: {type: object}}
- {id: d, async: true, run: make, output_schema: {type: text}}
- {run: make, output_schema: {$ref: "https://example.com/schema.json"}}
- {run: make, output_schema: {$schema: [1]}}
- action: join
  depends_on: [a, b, c, d]
  output_schema:
    type: array
    properties:
      b: {properties: {n: {type: integer}}}
      c: {type: object}
