"""Embedding tables larger than the devices.

A step looks up few of a table's rows. So the devices hold only a cache of rows, and before each call the
host works out which ones the batch needs and brings them there.

Imports run down this list:

    step, runner     take over the calls whose arguments hold tables
    checkpoints/     `save` and `restore`
    compile/         turns a step on whole tables into one on the rows that it looks up
    table            what the user holds
    runtime/         moves rows between the cache and a store
    stores/          host memory, LMDB and Valkey
    directory, index, records
"""
