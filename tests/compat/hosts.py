from fastemb.compat import tpu


def make_host(parameters, features=None, strategy="div", **tables):
    """A host of the given tables, by default one called "t" with 7 rows of 2 columns."""
    return tpu.configure_tpu_embedding_host(
        tpu.EmbeddingConfigSpec(
            table_to_config_dict=tables or {"t": tpu.TableConfig(7, 2)},
            feature_to_config_dict=features,
            optimization_parameters=parameters,
            partition_strategy=strategy,
        )
    )


def state_of(host):
    """All rows and slots, in a form that ``==`` compares bit for bit."""
    everything = host.retrieve_all_tpu_embedding_parameters(1, 0)
    return [array.tobytes() for arrays in everything for array in arrays]
