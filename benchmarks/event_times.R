# R's side of event_times.py: the CPU time of coxph, with its formula, on the table from standard input.
library(survival)
formula <- as.formula(commandArgs(TRUE)[1])
rows <- read.csv(file("stdin"), colClasses = "numeric")
seconds <- c()
for (turn in 1:3) {
  used <- system.time(fit <- coxph(formula, rows))
  seconds <- c(seconds, used[["user.self"]] + used[["sys.self"]])
}
found <- list(seconds = median(seconds), params = unname(coef(fit)), bse = sqrt(diag(fit$var)))
cat(jsonlite::toJSON(found, auto_unbox = TRUE, digits = I(12)))
