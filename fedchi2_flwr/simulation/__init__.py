"""Virtual sites, for a study that runs on one machine: their records, and which of them fail.

The protocol is the same as among real sites. But all the data are at hand, so a study can be
completed and checked from them first, and a message may quote them.

=================  ================================================================================
`virtual_sites`    The sites of a command or a Flower simulation: from files, or the demo data.
`held`             The sites of a library call: paths or DataFrames that the program holds.
`partition`        Dealing one set of records to several sites, at random or by a column.
`preparation`      Completing a study from the data, and raising what a site would refuse.
`devices`          The kinds of device in a modelled fleet, and which client is which.
`metering`         The CPU and memory that one virtual client uses for one message.
`demo_data`        The bundled counts from UCI Adult.
`centralized`      SciPy's answer on the pooled records, for the demo to print beside its own.
=================  ================================================================================
"""
