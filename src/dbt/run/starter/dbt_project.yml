# With no `profile`, the tables go to lake/ in this folder.
name: "PROJECT_NAME"

clean-targets: [target, dbt_packages]
