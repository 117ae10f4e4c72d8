# mgcv's p-values for the samples of calibration.py. gaulss is given the true transformation.
suppressMessages(library(mgcv))
model <- commandArgs(TRUE)[1]
samples <- read.csv(file("stdin"))
terms <- "z + treated + s(a) + s(b) + s(c) + te(d, e) + te(f, g)"
pvalues <- function(rows) {
  fit <- switch(model,
    cox = gam(reformulate(terms, "y"), family = cox.ph(), weights = event, data = rows),
    polr = gam(reformulate(terms, "y"), family = ocat(R = 5), data = rows, method = "REML"),
    drift = gam(list(reformulate(terms, "latent"), ~ z + s(a) + s(b)), family = gaulss(), data = rows)
  )
  p <- summary(fit)$s.table[, "p-value"]
  found <- list("null curve" = p[["s(b)"]], "null surface" = p[["te(d,e)"]], power = p[["s(c)"]])
  if (model == "drift") found[["null scale"]] <- p[["s.1(b)"]]
  found
}
cat(jsonlite::toJSON(unname(lapply(split(samples, samples$seed), pvalues)), auto_unbox = TRUE, digits = 8))
