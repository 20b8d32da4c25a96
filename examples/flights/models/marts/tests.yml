models:
  - name: daily_status
    columns:
      - name: origin
        data_tests:
          - relationships:
              arguments: {to: ref('origins'), field: origin}
      - name: status
        data_tests:
          - accepted_values:
              arguments: {values: [scheduled, flown, cancelled]}
  - name: fleet
    columns:
      - name: tailnum
        data_tests: [unique, not_null]

unit_tests:
  - name: only_flights_that_flew_count_for_a_plane
    model: plane_totals
    given:
      - input: ref('flights')
        rows:
          - {tailnum: N1, status: flown, distance: 200}
          - {tailnum: N1, status: flown, distance: 300}
          - {tailnum: N1, status: cancelled, distance: 900}
    expect:
      rows:
        - {tailnum: N1, flights: 2, miles: 500}
