"""Model-written prompts for comparing pretrained models with transformers."""

SENTENCES = [
    "The house is wonderful.",
    "Good morning.",
    "Where is the nearest railway station?",
    "I would like a cup of coffee with milk, please.",
    "The committee met on Tuesday and decided to postpone the vote until next spring.",
    "She has been learning to play the violin for seven years.",
    "Heavy rain is expected in the north of the country this weekend.",
    "Our flight was delayed by three hours because of a technical problem.",
    "Children under twelve may enter the museum free of charge.",
    "He forgot his keys, so he had to wait outside until his neighbour came home.",
    "The company plans to open two new factories and hire five hundred people.",
    "Could you tell me how much this jacket costs?",
    "Scientists have found a new species of frog in the rain forest.",
    "If you need help, call the number on the back of your card.",
    "The old bridge was closed after engineers discovered cracks in one of its pillars.",
    "We walked along the river and watched the sun go down.",
    "Prices rose faster than wages for the third year in a row.",
    "My grandmother bakes bread every Saturday.",
    "The results of the election will be announced tomorrow evening.",
    "Please switch off your phone before the concert begins.",
    "Although the team played well, it lost the final in the last minute.",
    "This book tells the story of a family that moved from the coast to the mountains.",
    "Doctors recommend at least thirty minutes of exercise a day.",
]
ARTICLES = [
    "The city council voted on Monday to replace its diesel buses with electric ones over the next "
    "six years. The plan will cost about 140 million dollars, half of which comes from a federal "
    "grant. Supporters said that the change would cut noise and improve the air near schools. "
    "Opponents warned that the power grid at the main depot is too weak to charge so many buses, "
    "and asked for a slower schedule. The first twenty buses are due to arrive in September.",
    "A storm swept across the coast on Friday night, tearing roofs from houses and leaving eighty "
    "thousand homes without power. Rescue crews used boats to reach families in two flooded "
    "villages, and nobody was seriously hurt. The weather service said that winds reached the "
    "highest speed recorded in the region in forty years. Schools will stay closed until Wednesday "
    "while workers clear fallen trees from the roads.",
    "Researchers who followed nine thousand adults for a decade report that those who slept less "
    "than six hours a night were more likely to develop heart disease. The link remained after "
    "they allowed for smoking, diet and income. The authors caution that the study cannot prove "
    "cause, since people who are already ill may sleep badly. They now plan a trial in which "
    "volunteers are coached to go to bed earlier.",
    "A bakery that has stood on the market square since 1908 will close at the end of the month. "
    "Its owner, the founder's great-granddaughter, said that the cost of flour and electricity had "
    "doubled in three years and that she could not find anyone willing to start work at three in "
    "the morning. Customers have queued around the block since the news broke, and a group of "
    "them is trying to raise enough money to run the shop as a cooperative.",
    "Divers have found the wreck of a merchant ship that sank in a gale more than three hundred "
    "years ago. It lies in sixty metres of cold water, which has preserved the hull and much of "
    "the cargo, including barrels of tar and crates of glassware. Archaeologists say that the find "
    "will show how goods moved between northern ports. The site is now protected by law, and its "
    "exact position is being kept secret to deter looters. A museum will show a model next year.",
]
