data {
  int<lower=1> n;
  int<lower=1> d;
  int<lower=0, upper=1> matern;
  array[n] vector[d] x;
  vector[n] y;
  vector[d + 3] centre;
  vector[d + 3] spread;
}
transformed data {
  array[n] real first_input;
  for (i in 1:n) {
    first_input[i] = x[i, 1];
  }
}
parameters {
  vector[d + 3] theta; // log noise, mean, log outputscale, log lengthscales
}
model {
  real amplitude = exp(theta[3] / 2);
  array[d] real lengthscale = to_array_1d(exp(theta[4:]));
  matrix[n, n] signal;
  if (matern) {
    signal = gp_matern52_cov(x, amplitude, lengthscale);
  } else if (d == 1) {
    // With a single lengthscale Stan has a much faster, hand-derived gradient.
    signal = gp_exp_quad_cov(first_input, amplitude, lengthscale[1]);
  } else {
    signal = gp_exp_quad_cov(x, amplitude, lengthscale);
  }
  theta ~ normal(centre, spread);
  y ~ multi_normal_cholesky(rep_vector(theta[2], n), cholesky_decompose(add_diag(signal, exp(theta[1]))));
}
