"""Model-written questions and task wordings. `{a|b}` is a choice, and choices nest.

Five kinds of question about pictures stay out, to measure a head on kinds that it never saw: advice on what to wear,
bring, buy or do; jokes and riddles; cost and value; sounds, smells and tastes; history, culture and symbolism.
"""

import re
from random import Random

_INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")
_IT = "{this|the} {image|image|picture|photo|photograph|scene}"
_PAGE = "{this|the} {image|image|chart|graph|figure|page|document|screenshot|diagram|plot}"
_PLEASE = "{|||Please |Can you |Could you |I need you to }"
_AT_LENGTH = (
    "{||| in detail| in detail| in great detail| thoroughly| as fully as you can| in a paragraph| step by step}"
)
_CLOSING = (
    "{||||| Explain your reasoning.| Be specific.| Give a detailed answer.| Answer in several sentences."
    "| Mention everything you notice.| Use a list.| Explain why.}"
)
_HERE = f"{{here|in {_IT}|in {_IT}}}"
_WHY = (
    "{| Why?| How can you tell?| Explain.| Explain your answer.| Give reasons.| What makes you think so?| Elaborate.}"
)

PHOTO_DESCRIPTIONS = (
    *[f"{_PLEASE}{{describe|describe|explain|analyze|go through}} {_IT}{_AT_LENGTH}."] * 4,
    f"{{Write|Give|Provide|Compose}} a {{detailed|long|thorough|complete|vivid}} {{description|account}} of {_IT}.",
    f"What {{is happening|is going on|do you see|can you see|is shown|is there}} in {_IT}?{_CLOSING}",
    f"{{Tell me|Say|Write down}} {{everything you can|what you notice|all you know|more}} about {_IT}.",
    f"{_PLEASE}describe {_IT} {{to someone who cannot see it|for a blind person|to a child|for a catalogue"
    "|to a painter|from left to right|from foreground to background|like a tour guide}.",
    f"{_PLEASE}{{describe|discuss|comment on}} the {{colors|lighting|composition|background|setting|mood|textures"
    f"|main subject|people|weather|style}}{{| and the atmosphere| and the layout}} {{of|in}} {_IT}{_AT_LENGTH}.",
    f"{{List|Name|Identify}} {{all the|the main|five|the visible}} {{objects|things|elements|details}} in {_IT}"
    "{| and describe each one| and say where they are| and their colors| and what they are for}.",
    f"{{Write|Make up|Compose}} a {{short story|story|poem|news report|blog post|diary entry|social media post"
    f"|product description|postcard|travel advertisement}} {{about|inspired by|based on}} {_IT}.",
    f"{{Where|When|Why|At what time of day|In what season}} {{might|could}} {_IT} have been taken?{_CLOSING}",
    f"What {{is unusual|is interesting|stands out|matters most|might be dangerous|is beautiful}} in {_IT}?{_CLOSING}",
    f"What {{might happen next|happened just before|can be inferred|story is told}} in {_IT}?{_CLOSING}",
    f"What {{mood|feeling|message|impression}} does {_IT} {{convey|give|create}}{{|, and how|, and why}}?{_CLOSING}",
    f"How {{could you improve|would you recreate|would you summarize|would a photographer judge}} {_IT}?{_CLOSING}",
    f"{{Write|Suggest}} {{alt text|a caption|three captions|a title and a summary|five questions}} for {_IT}.",
    f"{{How many things are|Who or what is|Which colors are|Is there any text|Are there people}} in {_IT}?{_CLOSING}",
    "{What is this|What am I looking at|What kind of place is this|What is the main subject}?"
    "{ Describe it in detail.| Tell me about it.| Explain how you can tell.| Give some background.}",
)
PHOTO_QUESTIONS = (
    f"Is {_IT} {{indoors or outdoors|by day or at night|in a city or the country|real or staged"
    f"|edited|in summer|by a professional|a drawing or a photograph|up close or from afar}}?{_WHY}",
    "{Is there|Can you see|Do you see|Does it show} {a person|an animal|a vehicle|a building|a tree|any food|water"
    f"|a sign|a child|the sky|a logo|anything red|anything broken}} {_HERE}?{_WHY}",
    "How many {people|animals|objects|colors|vehicles|windows|plants|different things} {are|can you count|can be seen}"
    f" {_HERE}{{|, and what are they|, and where}}?{_CLOSING}",
    "What is {on the left|on the right|in the middle|at the top|at the bottom|in the background|in front|the largest"
    f" thing|the smallest thing|closest to the camera|partly hidden}} {_HERE}?{_CLOSING}",
    f"{{How are the objects arranged|How do the things relate to each other|What is next to what}} {_HERE}?{_CLOSING}",
    "What {is the weather like|time of day is it|season is it|is the climate like|kind of light is there|kind of room"
    f" is it|type of landscape is it|kind of event is it|activity is going on|sport is played}} {_HERE}?{_WHY}",
    "What {are the people|is the person|is the animal|is everyone|might the photographer be} {doing|feeling|thinking"
    f"|looking at|waiting for|trying to achieve}} {_HERE}?{_WHY}",
    f"Who {{might have taken|is the audience of|would be interested in|would live or work in}} {_IT}?{_WHY}",
    f"Why {{would someone take|would anyone share|do people like|might someone keep}} {_IT}?{_CLOSING}",
    "What {materials|shapes|patterns|textures|tools|plants|species|machines|furniture|kinds of food|clothes} "
    f"{{can you identify|appear|are used|are visible}} {_HERE}{{|, and what are they like|, and why}}?{_CLOSING}",
    f"{{What is the purpose of|How does one use|What are the parts of|How would one make|Who cares for|What are"
    f" the benefits of|What are the features of}} {{the main object|the subject|what is shown}} {_HERE}?{_CLOSING}",
    f"{{Explain|What is|Discuss}} the {{science|physics|biology|engineering|geography|geometry|technology|ecology}} "
    f"{{behind|of}} {{what is shown in |}}{_IT}.{_CLOSING}",
    "What {risks|hazards|challenges|problems|obstacles|safety concerns|difficulties|advantages and disadvantages} "
    f"{{are there|do you see|might one face|could arise}} {_HERE}?{_CLOSING}",
    f"{{How would {_IT} change|What would be different|What would happen}} if {{it were night|it rained|it were winter"
    f"|the subject left|the colors were reversed|it were seen from above|a crowd came|ten years passed}}?{_CLOSING}",
    f"What {{skills|preparation|work|gear|steps|knowledge}} {{went into|would it take to create}} {_IT}?{_CLOSING}",
    f"What {{impact|effect}} {{does|could}} what is shown {_HERE} have on {{the environment|people|health|daily life"
    f"|a community|wildlife|the viewer}}?{_CLOSING}",
    f"What {{can we learn from|follows from|is missing from|is wrong with|is unclear in|is easy to overlook in"
    f"|do you like about|do you think of|is surprising in|is the theme of}} {_IT}?{_WHY}",
    f"{{Critique|Rate|Review|Judge|Evaluate}} the {{quality|composition|framing|exposure|focus|appeal|design}} of {_IT}"
    "{.| from 1 to 10, with reasons.|, with its strengths and weaknesses.| as an art critic would.}",
    f"{{Which camera settings|What technique|What lens and angle|What artistic style}} {{produced|suits}} {_IT}?{_WHY}",
    "{Compare|Contrast} {the foreground and the background|the left and right halves|the two main things|the light and"
    f" dark areas|the natural and man-made parts}} {{of|in}} {_IT}{_AT_LENGTH}.",
    f"{{Classify|Categorize|Tag|Label}} {_IT}{{ and explain your choice| with ten keywords| for a photo library"
    "| as nature, people, food, city or other, and say why| with hashtags}.",
    f"{{Return|Give|Output}} {{the objects in|the attributes of|a summary of|the contents of}} {_IT} as "
    "{JSON|a table|a bulleted list|a numbered list|YAML|Markdown with headings}.",
    f"{{Write|Draft|Create}} {{an email|a letter|a dialogue|a haiku|a song|a speech|a review|an inspection report"
    f"|a lesson|a quiz|a tweet|a film scene|a slogan|an essay|an image prompt}} {{about|for}} {_IT}.",
    "{Imagine you are|Pretend to be|You are|Act as} {a detective|a scientist|a journalist|a teacher|an architect"
    "|a sports commentator|a robot|the subject|an inspector}. {Say what you notice in|Report on|Talk about"
    f"|Say what you make of}} {_IT}.",
    f"{{Imagine you are in|Suppose you walked into|You wake up in}} {_IT}. {{What happens?|What do you see around you?"
    "|How do you feel?|Tell me about your day.}",
    f"{{Give|Write}} {{instructions|a step-by-step guide|a plan|a checklist}} {{for drawing|for painting|for editing"
    f"|for cleaning up|for building a model of|for finding the place in}} {_IT}.",
    f"{{Give me|Tell me|List}} {{three|five|some|a few}} {{facts|observations|ideas|questions and answers|adjectives"
    f"|interesting details}} about {_IT}.",
    f"{{I took|I found|My friend sent me|I am writing about|I do not understand}} {_IT}. {{What is it?|Can you help?"
    "|What does it show?|What can you tell me?|Where could it be?|Is anything odd about it?}",
    f"Is {_IT} {{suitable|right|appropriate}} for {{children|a website|a textbook|a poster|a wallpaper}}?{_WHY}",
    f"{{Which country|What kind of place|Which region|What environment}} {{could this be|is shown in {_IT}}}?{_WHY}",
    f"{{Summarize|Describe|Caption}} {_IT} {{in one sentence|in two sentences|briefly|in 50 words|in simple words}}.",
    f"{{Describe {_IT} in|Say what this is in|Write a caption in}} {{German|French|Spanish|Italian}}.",
)
ABOUT_A_THING = (
    f"{{Tell me about|Describe|Say more about|Focus on|Explain|Analyze|Look closely at}} the TEXT {_HERE}.",
    f"What {{color|shape|size|kind|material|condition|style|age}} is the TEXT {_HERE}?{_WHY}",
    f"{{Where is|What is near|What is behind|What is special about|What is happening to|Who uses}} the TEXT?{_CLOSING}",
    f"{{Why is the TEXT|What is the role of the TEXT|How did the TEXT get|How big is the TEXT}} {_HERE}?{_CLOSING}",
    "{How does the TEXT work|What is the TEXT for|How is the TEXT made|What does the TEXT suggest|How does the TEXT"
    f" differ from a typical one|How does the TEXT affect the scene|What might happen to the TEXT}}?{_CLOSING}",
    "Write {a few sentences|a story|a paragraph|a poem} {about|from the point of view of} the TEXT.",
)
ABOUT_GRAPHICS = (
    *[f"{_PLEASE}{{describe|describe|explain|analyze|summarize|interpret}} {_PAGE}{_AT_LENGTH}."] * 4,
    f"What {{does {_PAGE} show|is {_PAGE} about|can be learned from {_PAGE}|is the purpose of {_PAGE}}}?{_CLOSING}",
    f"{_PLEASE}{{read|transcribe|extract|write out}} {{the|all the}} text in {_PAGE}.",
    f"What are the {{main points|trends|key findings|labels and values|sections|options}} in {_PAGE}?{_CLOSING}",
    f"{_PLEASE}describe the {{layout|structure|axes and the data|design|contents|elements}} of {_PAGE}{_AT_LENGTH}.",
    f"{{Write|Give}} {{a report on|a detailed description of|a summary of|alt text for|three facts from}} {_PAGE}.",
    f"{{Explain|Present}} {_PAGE} to {{a beginner|a colleague|someone who cannot see it|a student}}.",
    f"{{What kind of document is this|How would someone use this|Which part stands out}}?{_CLOSING}",
    "{Turn this into a table|Compare the values shown|List everything that is written here}.",
    f"What is the {{title|highest value|lowest value|first line|time span|unit|topic|legend}} {{of|in}} {_PAGE}?{_WHY}",
    f"{{Is|Was}} {_PAGE} {{clear|misleading|complete|well designed|scientific|easy to read}}?{_WHY}",
    f"{{Who is the audience of|Who might have made|What is missing from|What questions arise from|What method is behind"
    f"|What conclusion follows from|What patterns or outliers are in|How do I read}} {_PAGE}?{_CLOSING}",
    f"{{Write|Give}} {{an abstract for|an email about|a quiz on|a critique of|Python code to reproduce|JSON for"
    f"|Markdown for|a forecast from|keywords for|a slide about}} {_PAGE}.",
)
ABOUT_SEVERAL = (
    f"{_PLEASE}{{describe|compare|contrast}} {{these|the}} {{images|pictures}}{_AT_LENGTH}.",
    f"What {{do these images have in common|are the differences between the images|does each image show}}?{_CLOSING}",
    "{Write a story that links these pictures|Describe each image in turn|Describe the first image, then the last}.",
)
FOLLOW_UPS = (
    f"{_PLEASE}{{explain that|go on|expand on your answer|say more about it|justify that}}{_AT_LENGTH}.",
    "{Rewrite|Redo|Rephrase} {your previous answer|that|your response} {as a list|as a poem|for a child|more formally"
    "|in simpler words|as a table|as an email|in the style of a newspaper|with more detail|as JSON|with an analogy}.",
    "{Summarize|Critique|Check|Improve} {your previous answer|what you just wrote|your reply}{|, step by step}.",
    "{Give|Add|Suggest} {an example|three more examples|another point of view|some alternatives|the pros and cons}.",
    "{Why is that|Are you sure|What else is important|What would change if it were twice as large}?" + _CLOSING,
)
AROUND_PROMPTS = (
    "TEXT{ |\n|\n\n}{Explain in detail.|Think step by step.|Give a thorough answer with examples.|Show your work.}",
    "{Answer in detail|Explain step by step|Write a long answer to this|Give a well-organized reply}:{ |\n}TEXT",
    "{Pretend to be|Act as|Imagine you are|Take the role of} {a teacher|a scientist|a pirate|a doctor|a poet"
    "|an engineer|a historian|a detective|a coach}{. Reply in character| and answer this}:{ |\n}TEXT",
    "{Write|Compose|Draft} {an essay|a blog post|a short story|an email|a speech|a dialogue|a news article|a poem"
    "|a lesson plan|a persuasive letter} {about|inspired by|on} {this|the following}:{ |\n}TEXT",
    "{Write|Develop|Implement} a {Python|Python|Python|JavaScript|C++} {program|function} {for|about} this:\nTEXT",
)
AROUND_PASSAGES = (
    *["{Summarize|Summarise|Sum up|Write a summary of}{| this| the following text| this article}:{ |\n|\n\n}TEXT"] * 3,
    "TEXT\n\n{Summarize the above.|What are the key points?|Explain this in plain words.|What is this about?}",
    "{Rewrite|Paraphrase|Proofread|Simplify|Continue|Turn into a news report}{| the following}:{ |\n}TEXT",
    "{Extract|List} the {names|facts|dates and numbers|main ideas} in this text{| as JSON| as a table}:\nTEXT",
)
INTO_LANGUAGE = ("Translate {this |the following |}{to|into} {German|German|German|French|Spanish}:{ |\n}TEXT",)
INTO_ENGLISH = ("Translate {this |the following |this text |}{to|into} English:{ |\n}TEXT",)


def phrase(templates: tuple[str, ...], random: Random, text: str = "") -> str:
    """One wording, with `text` in the place of TEXT."""
    wording, choices = random.choice(templates), 1
    while choices:
        wording, choices = _INNERMOST_CHOICE.subn(lambda match: random.choice(match[1].split("|")), wording)
    if wording.startswith(("Can you", "Could you")):
        wording = wording.removesuffix(".") + "?"
    return (wording[0].upper() + wording[1:]).replace("TEXT", text)
