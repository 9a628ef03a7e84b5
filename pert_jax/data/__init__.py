"""The token store, packing, selection and shuffling, and the tf.data pipeline."""
