sources:
  - name: nyc
    description: The flights that left New York in 2013. Paths start at the project's folder.
    tables:
      - name: flights
        config:
          meta:
            external_location: ../../data/flights/*.parquet
      - name: airlines
        config:
          meta:
            external_location: ../../data/airlines.csv
      - name: airports
        config:
          meta:
            external_location: ../../data/airports.csv
      - name: planes
        config:
          meta:
            external_location: ../../data/planes.parquet
