name: flights

vars:
  # The last month of 2013 that has happened. Count it up from 1 to replay the year.
  month: 12
