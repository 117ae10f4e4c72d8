# Makes families_of_contrasts.json, emmeans' pairwise, interaction and simultaneous contrasts:
#     apt-get install r-cran-{emmeans,jsonlite}
#     Rscript tests/predict/families_of_contrasts.R > tests/predict/families_of_contrasts.json
suppressPackageStartupMessages(library(emmeans))
set.seed(1)
numbers <- function(contrasts, ...) {
  found <- summary(contrasts, infer = TRUE, ...)
  with(found, list(estimate = I(estimate), se = I(SE), lower = I(lower.CL), pvalue = I(p.value)))
}
feeds <- emmeans(lm(weight ~ feed, chickwts), "feed")
looms <- lm(breaks ~ wool * tension, warpbreaks)
cars <- emmeans(lm(mpg ~ wt * factor(am), mtcars), ~ am | wt, at = list(wt = c(2, 2.5, 3, 3.5)))
cat(jsonlite::toJSON(list(
  pairs = numbers(pairs(feeds, reverse = TRUE)),
  pairs_by = numbers(pairs(emmeans(looms, ~ tension | wool), reverse = TRUE)),
  interaction = numbers(
    contrast(emmeans(looms, ~ wool * tension), interaction = "trt.vs.ctrl"), adjust = "none"
  ),
  dunnett = numbers(contrast(feeds, "trt.vs.ctrl"), adjust = "mvt"),
  set = numbers(pairs(cars, reverse = TRUE)),
  band = numbers(pairs(cars, reverse = TRUE), by = NULL, adjust = "mvt")
), digits = 10), "\n")
