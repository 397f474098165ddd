"""Back ends touch pixels. They trust their input and know no estimator."""
