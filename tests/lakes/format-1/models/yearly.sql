{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='at', begin='2020-01-01', batch_size='year') }}

select * from (values (date '2020-06-01', 'a'), (date '2022-06-01', 'b')) v("at", v)
