# Writes term_references.json: Rscript term_references.R, in this folder.
library(mgcv)
library(jsonlite)
set.seed(1)
n <- 300
t <- runif(n)
data <- round(data.frame(t, x = sin(5 * t) + rnorm(n, sd = 0.25), z = runif(n)), 4)
data$g <- sample(c("a", "b", "c"), n, TRUE)
data$y <- round(with(data, 4 * t^2 + sin(2 * x) + cos(4 * z) + (g == "b") + rnorm(n, sd = 0.2)), 4)

smooth <- gam(y ~ s(t, bs = "ps", k = 8) + s(x, bs = "ps", k = 8) + s(z, bs = "ps", k = 8),
              data = data, method = "REML")
overlap <- concurvity(smooth)[, -1]
terms <- predict(lm(y ~ t + g + poly(x, 2) + t:g, data), data[1:5, ], type = "terms")
write_json(
  list(data = data, worst = unname(overlap["worst", ]), observed = unname(overlap["observed", ]),
       importance = unname(apply(predict(smooth, type = "terms"), 2, function(f) sqrt(mean(f^2)))),
       terms = as.data.frame(terms), constant = attr(terms, "constant")),
  "term_references.json", dataframe = "columns", digits = 10, auto_unbox = TRUE)
