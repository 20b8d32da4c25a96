{{ config(materialized='table' if var('step', 1) == 0 else 'view') }}

select {{ var('step', 1) }} as step
