name: kept
profile: kept
