# Writes references.json: simulated rows, mice's imputations of them, and mice's pooled fits.
#
#   apt-get install r-cran-{mice,mitml,survival,jsonlite}
#   Rscript tests/pooling/make_references.R tests/pooling/references.json

suppressPackageStartupMessages({
  library(mice)
  library(survival)
})
set.seed(1)
n <- 90
rows <- data.frame(x = round(rnorm(n), 2), g = factor(sample(c("a", "b", "c"), n, TRUE)))
effect <- 0.6 * rows$x + 0.5 * (rows$g == "b")
rows$y <- round(effect + rnorm(n), 2)
rows$sick <- rbinom(n, 1, plogis(effect))
rows$visits <- rpois(n, exp(effect))
rows$time <- round(pmin(rweibull(n, 1.5, exp(-effect)), 1.5), 2) + 0.01
rows$event <- as.integer(rows$time < 1.5)
rows$x[sample(n, 25)] <- NA
rows$g[sample(n, 15)] <- NA
imputed <- mice(rows, m = 6, seed = 1, printFlag = FALSE)
tables <- complete(imputed, "all")

# Each case has our response, R's fitter, and R's response where it is another.
tight <- glm.control(epsilon = 1e-14, maxit = 100)
cases <- list(
  logit = list("sick", function(f, d) glm(f, binomial, d, control = tight)),
  poisson = list("visits", function(f, d) glm(f, poisson, d, control = tight)),
  normal = list("y", function(f, d) survreg(f, d, dist = "gaussian"), "Surv(y)"),
  weibull = list("Surv(time, event)", function(f, d) survreg(f, d)),
  coxph = list("Surv(time, event)", function(f, d) coxph(f, d))
)

describe <- function(model, case, dfcom = NULL) {
  response <- if (length(case) > 2) case[[3]] else case[[1]]
  fit <- function(terms) {
    as.mira(lapply(tables, function(d) case[[2]](as.formula(paste(response, "~", terms)), d)))
  }
  pooled <- pool(fit("x + g"), dfcom = dfcom)
  shown <- summary(pooled, conf.int = TRUE)
  found <- list(
    formula = paste(case[[1]], "| x + g ~", model), dfcom = pooled$pooled$dfcom[1],
    params = shown$estimate, bse = shown$std.error, df = shown$df, fmi = pooled$pooled$fmi,
    pvalues = shown$p.value, lower = shown$`2.5 %`, upper = shown$`97.5 %`
  )
  if (!model %in% c("normal", "weibull")) {
    fits <- lapply(c("x + g", "x"), function(terms) unname(fit(terms)$analyses))
    test <- mitml::testModels(fits[[1]], fits[[2]], df.com = if (is.null(dfcom)) found$dfcom)
    found$d1 <- as.vector(test$test)[1:4]
  }
  found
}

statistics <- c(1.2, 5.3, 3.1, 7.7, 2.4, 4.0)
jsonlite::write_json(
  list(
    rows = tables[[1]][-(1:2)],
    imputed = unname(lapply(tables, function(d) d[1:2])),
    fits = Map(describe, names(cases), cases),
    large_sample = describe("logit", cases$logit, Inf),
    d2 = list(statistics = statistics, test = as.vector(unlist(mitml:::.D2(statistics, 1))))
  ),
  commandArgs(TRUE)[1],
  auto_unbox = TRUE, digits = 10, dataframe = "columns"
)
