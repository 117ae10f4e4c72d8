# Writes references.json: R's estimates for the models that the tests here fit again.
#
#   apt-get install r-cran-{survival,ordinal,mass,boot,cardata,kmsurv,jsonlite}
#   Rscript tests/reference/make_references.R tests/reference/references.json
#
# The tests read the same tables from the rdatasets package, and prepare them in conftest.py.

suppressPackageStartupMessages({
  library(survival)
  library(ordinal)
})
invisible(Sys.setlocale("LC_COLLATE", "C"))

packaged <- function(name, package) {
  found <- new.env()
  data(list = name, package = package, envir = found)
  found[[name]]
}

tables <- list(
  lung = lung, veteran = veteran, colon = colon, deaths = subset(colon, etype == 2), pbc = pbc,
  rotterdam = rotterdam, gbsg = gbsg, mgus2 = mgus2, nwtco = nwtco, heart = heart, cgd = cgd,
  kidney = kidney, diabetic = diabetic, bladder = bladder, tobin = tobin,
  channing = subset(boot::channing, entry < exit),
  housing = MASS::housing, birthwt = MASS::birthwt, pima = MASS::Pima.tr, cats = MASS::cats,
  wine = ordinal::wine, soup = ordinal::soup, wvs = carData::WVS, mroz = carData::Mroz,
  beps = carData::BEPS, prestige = carData::Prestige, mtcars = mtcars, airquality = airquality,
  bcdeter = packaged("bcdeter", "KMsurv"),
  # Ozone under a detection limit of 15, and deaths known only to the quarter of a year.
  ozone = transform(subset(airquality, !is.na(Ozone)),
    lower = ifelse(Ozone < 15, NA, Ozone), upper = pmax(Ozone, 15)
  ),
  quarters = transform(lung,
    lower = ifelse(status == 2, time %/% 91 * 91, time),
    upper = ifelse(status == 2, time %/% 91 * 91 + 91, NA)
  )
)
tables$tobin <- transform(tobin, lower = ifelse(durable > 0, durable, NA), upper = durable)

# rdatasets holds factors as text or numbers, so their levels are in sorted order here too.
table_of <- function(name) {
  plain <- function(column) {
    if (is.factor(column)) type.convert(as.character(column), as.is = TRUE) else column
  }
  as.data.frame(lapply(tables[[name]], plain))
}
in_r <- function(...) as.formula(gsub("\\bC\\(", "factor(", paste(...)), env = parent.frame())
ours <- function(response, location, scale, model) {
  paste(paste(c(response, location, scale), collapse = " | "), "~", model)
}
estimates <- function(values, covariance, names = base::names(values)) {
  list(
    params = as.list(setNames(values, names)),
    bse = as.list(setNames(sqrt(diag(covariance)), names))
  )
}

ordinal_data <- function(data, response, levels, weights) {
  frame <- table_of(data)
  frame[[response]] <- factor(frame[[response]], levels, ordered = TRUE)
  frame$w <- if (is.null(weights)) 1 else frame[[weights]]
  frame
}

by_clm <- function(data, response, levels, location, scale = NULL, weights = NULL, link = "logit") {
  frame <- ordinal_data(data, response, levels, weights)
  arguments <- list(in_r(response, "~", location), link = link, weights = frame$w)
  if (!is.null(scale)) {
    # Our location effects are in units of sigma at the mean of each numeric scale column.
    numbers <- Filter(function(name) is.numeric(frame[[name]]), all.vars(in_r("~", scale)))
    centred <- scale
    for (name in numbers) {
      frame[[paste0(name, "_centred")]] <- frame[[name]] - weighted.mean(frame[[name]], frame$w)
      centred <- gsub(name, paste0(name, "_centred"), centred)
    }
    arguments$scale <- in_r("~", centred)
  }
  fit <- do.call(clm, c(arguments, list(data = frame, gradTol = 1e-9)))
  cuts <- seq_along(fit$alpha)
  names <- c(names(fit$beta), sprintf("scale:%s", sub("_centred", "", names(fit$zeta))))
  model <- c(logit = "polr", probit = "polr(base='normal')", cloglog = "polr(base='gumbel_min')")
  c(
    list(
      data = data, formula = ours(response, location, scale, model[[link]]), weights = weights,
      ordered = setNames(list(levels), response), llf = fit$logLik, thresholds = as.list(fit$alpha)
    ),
    estimates(coef(fit)[-cuts], vcov(fit)[-cuts, -cuts], names)
  )
}

by_nominal_test <- function(data, response, levels, location, weights = NULL) {
  frame <- ordinal_data(data, response, levels, weights)
  fit <- do.call(clm, list(in_r(response, "~", location), data = frame, weights = frame$w))
  tests <- nominal_test(fit)[-1, ]
  pvalues <- setNames(tests[["Pr(>Chi)"]], rownames(tests))
  list(
    data = data, formula = ours(response, location, NULL, "polr"), weights = weights,
    ordered = setNames(list(levels), response), pvalues = as.list(na.omit(pvalues))
  )
}

by_survreg <- function(model, data, response, location, scale = NULL, weights = NULL) {
  frame <- table_of(data)
  frame$w <- if (is.null(weights)) 1 else frame[[weights]]
  if (!is.null(frame$lower) && model != "normal") frame$lower[frame$lower == 0] <- NA
  theirs <- sub("Interval\\((.*)\\)", "Surv(\\1, type = 'interval2')", response)
  fit <- survreg(
    in_r(theirs, "~", location, if (!is.null(scale)) sprintf("+ strata(%s)", scale)), frame,
    weights = w, dist = sub("^normal", "gaussian", model), rel.tolerance = 1e-13, maxiter = 200
  )
  # survreg has a log sigma per stratum. Ours are the first, and the differences from it.
  first <- length(coef(fit)) + 1
  contrast <- diag(nrow(fit$var))
  contrast[-seq_len(first), first] <- -1
  others <- if (!is.null(scale)) paste0("scale:", scale, sort(unique(frame[[scale]]))[-1])
  c(
    list(
      data = data, formula = ours(response, location, scale, model), weights = weights,
      llf = fit$loglik[2]
    ),
    estimates(
      drop(contrast %*% c(coef(fit), log(fit$scale))), contrast %*% fit$var %*% t(contrast),
      c(names(coef(fit)), "scale:Intercept", others)
    )
  )
}

by_glm <- function(link, data, response, location, weights = NULL) {
  frame <- table_of(data)
  frame$w <- if (is.null(weights)) 1 else frame[[weights]]
  formula <- in_r(response, "~", location)
  fit <- glm(formula, binomial(link), frame, weights = w, epsilon = 1e-14, maxit = 100)
  covariance <- vcov(fit)
  if (link == "probit") {
    # glm uses the expected information, which is the observed one only for the logit link.
    two_levels <- in_r(sprintf("factor(%s) ~", response), location)
    covariance <- vcov(clm(two_levels, data = frame, weights = w, link = link, gradTol = 1e-9))
  }
  c(
    list(
      data = data, formula = ours(response, location, NULL, link), weights = weights,
      llf = as.numeric(logLik(fit))
    ),
    estimates(coef(fit), covariance)
  )
}

by_lm <- function(data, response, location, weights = NULL) {
  frame <- table_of(data)
  if (!is.null(weights)) frame <- frame[rep(seq_len(nrow(frame)), frame[[weights]]), ]
  fit <- lm(in_r(response, "~", location), frame)
  n <- nobs(fit)
  variances <- c(diag(vcov(fit)) * fit$df.residual / n, 1 / (2 * n))
  c(
    list(
      data = data, formula = ours(response, location, NULL, "normal"), weights = weights,
      llf = as.numeric(logLik(fit))
    ),
    estimates(c(coef(fit), "scale:Intercept" = log(mean(resid(fit)^2)) / 2), diag(variances))
  )
}

cox_fit <- function(data, response, location) {
  coxph(in_r(response, "~", location), table_of(data), model = TRUE, eps = 1e-11)
}
cox_case <- function(data, response, location, ...) {
  list(data = data, formula = ours(response, location, NULL, "cox"), ...)
}

by_coxph <- function(data, response, location, groups = NULL) {
  clustered <- if (!is.null(groups)) sprintf("+ cluster(%s)", groups)
  fit <- cox_fit(data, response, paste(location, clustered))
  c(cox_case(data, response, location, groups = groups), estimates(coef(fit), fit$var))
}

by_zph <- function(data, response, location) {
  pvalues <- cox.zph(cox_fit(data, response, location))$table[, "p"]
  names(pvalues)[length(pvalues)] <- "global"
  cox_case(data, response, location, pvalues = as.list(pvalues))
}

by_martingale <- function(data, response, location) {
  residuals <- unname(resid(cox_fit(data, response, location)))
  cox_case(data, response, location, residuals = round(residuals, 3))
}

by_frailty <- function(data, response, location, group) {
  frailty <- sprintf("+ frailty(%s, distribution = 'gaussian', sparse = FALSE)", group)
  fit <- cox_fit(data, response, paste(location, frailty))
  term <- sprintf("re(%s)", group)
  cox_case(data, response, paste(location, "+", term), term = term, sd = sqrt(fit$history[[1]]$theta))
}

each <- function(make, cases, ...) lapply(cases, function(case) do.call(make, c(list(...), case)))

housing <- list("housing", "Sat", c("Low", "Medium", "High"), "Infl + Type + Cont", weights = "Freq")
wine <- list("wine", "rating", 1:5, "temp + contact")
soup <- list("soup", "SURENESS", 1:6, "PROD + DAY + SOUPTYPE + COLD")
wvs <- list(
  "wvs", "poverty", c("Too Little", "About Right", "Too Much"),
  "religion + degree + country + age + gender"
)
beps <- list("beps", "Blair", 1:5, "age + Europe + gender")
cohorts <- list(
  list("lung", "Surv(time, status)", "age + sex + ph.ecog"),
  list("veteran", "Surv(time, status)", "trt + celltype + karno + age"),
  list("deaths", "Surv(time, status)", "rx + sex + age + obstruct + nodes"),
  list("pbc", "Surv(time, status == 2)", "age + edema + log(bili) + log(albumin) + log(protime)"),
  list("rotterdam", "Surv(dtime, death)", "age + meno + size + grade + nodes + hormon"),
  list("gbsg", "Surv(rfstime, status)", "age + size + C(grade) + nodes + pgr + hormon"),
  list("mgus2", "Surv(futime, death)", "age + sex + hgb + creat"),
  list("nwtco", "Surv(edrel, rel)", "C(histol) + C(stage) + age")
)
lifetimes <- c(cohorts[c(1, 2, 4)], list(
  list("gbsg", "Surv(rfstime, status)", "age + nodes", weights = "grade"),
  list("veteran", "Surv(time, status)", "karno + age", scale = "celltype"),
  list("bcdeter", "Interval(lower, upper)", "C(treat)"),
  list("quarters", "Interval(lower, upper)", "age + sex"),
  list("ozone", "Interval(lower, upper)", "Wind + Temp")
))
binary <- list(
  list("birthwt", "low", "age + lwt + C(race) + smoke + ht"),
  list("pima", "type == 'Yes'", "glu + bmi + ped + age"),
  list("mroz", "lfp == 'yes'", "k5 + age + wc * inc + lwg"),
  list("housing", "Sat == 'High'", "Infl + Type + Cont", weights = "Freq")
)

references <- list(
  clm = each(by_clm, list(
    housing, wine, soup, wvs, beps,
    c(housing, scale = "Cont + Infl"), c(wine, scale = "temp"), c(soup, scale = "PROD"),
    c(wvs, scale = "country + age"), c(beps, scale = "age + Europe", weights = "Hague"),
    c(wine, link = "probit"), c(housing, link = "cloglog")
  )),
  survreg = c(
    each(by_survreg, lifetimes, "weibull"), each(by_survreg, lifetimes, "lognormal"),
    each(by_survreg, lifetimes, "loglogistic"),
    list(by_survreg("normal", "tobin", "Interval(lower, upper)", "age + quant"))
  ),
  glm = c(each(by_glm, binary, "logit"), each(by_glm, binary, "probit")),
  lm = each(by_lm, list(
    list("cats", "Hwt", "Bwt * Sex"),
    list("mtcars", "mpg", "poly(wt, 2) + hp + C(cyl)"),
    list("mtcars", "mpg", "wt + qsec", weights = "carb"),
    list("airquality", "log(Ozone)", "Solar.R + Wind + Temp"),
    list("prestige", "prestige", "education + income + type")
  )),
  coxph = each(by_coxph, cohorts),
  stratified = each(by_coxph, list(
    list("lung", "Surv(time, status)", "age + ph.ecog + strata(sex)"),
    list("veteran", "Surv(time, status)", "trt + karno + age + strata(celltype)"),
    list("colon", "Surv(time, status)", "rx + age + nodes + strata(etype)"),
    list("gbsg", "Surv(rfstime, status)", "age + size + nodes + hormon + strata(grade)")
  )),
  start_stop = each(by_coxph, list(
    list("heart", "Surv(start, stop, event)", "age + year + surgery + transplant"),
    list("cgd", "Surv(tstart, tstop, status)", "treat + age + inherit + steroids"),
    list("channing", "Surv(entry, exit, cens)", "sex")
  )),
  clustered = each(by_coxph, list(
    list("diabetic", "Surv(time, status)", "trt + age + risk", "id"),
    list("colon", "Surv(time, status)", "rx + age + nodes + strata(etype)", "id"),
    list("bladder", "Surv(stop, event)", "rx + number + size", "id"),
    list("cgd", "Surv(tstart, tstop, status)", "treat + age + inherit", "id")
  )),
  martingale = list(by_martingale("veteran", "Surv(time, status)", "trt + celltype + karno + age")),
  zph = each(by_zph, cohorts),
  nominal = each(by_nominal_test, list(housing, wine, soup, wvs)),
  frailty = each(by_frailty, list(
    list("kidney", "Surv(time, status)", "age + sex", "id"),
    list("diabetic", "Surv(time, status)", "trt + risk", "id"),
    list("cgd", "Surv(tstart, tstop, status)", "treat + age", "id")
  ))
)

as_json <- function(x) jsonlite::toJSON(x, auto_unbox = TRUE, digits = I(10), null = "null")
groups <- sapply(references, function(cases) paste(sapply(cases, as_json), collapse = ",\n"))
text <- paste(sprintf('"%s": [\n%s\n]', names(groups), groups), collapse = ",\n")
writeLines(c("{", text, "}"), commandArgs(trailingOnly = TRUE)[1])
