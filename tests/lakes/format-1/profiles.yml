kept:
  target: dev
  outputs:
    dev: {type: duckdb, path: kept.duckdb}
